# What each part of the realtime preset adds.
conditions: [fog, night, rain, snow]
runs:
  frozen: {method: source}
  default: {}
  no prompt: {prompt: none}
  prompt alone: {learning_rate: 0}
  no entropy in the prompt: {prompt_entropy: false}
  no entropy at all: {prompt_entropy: false, entropy_weight: 0}
  no statistics loss: {statistics_weight: 0}
  one state for all weathers: {weather_reset: false}
  every weight: {learn: all}
