# The realtime preset under load and misuse. No condition should end below the frozen model.
conditions: [fog, night, rain, snow, clear]
runs:
  frozen: {method: source}
  one frame in 5: {learn_every: 5}
  one frame in 20: {learn_every: 20}
  rate 1: {learning_rate: 1}
  every weight at rate 0.003: {learn: all, learning_rate: 0.003}
  no prompt: {prompt: none}
