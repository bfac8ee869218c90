# Is the gain the prompt's, or that of a learning rate 40 times CoTTA's? Not in the paper.
conditions: [fog, night, rain, snow]
rounds: 1
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  source: {method: source}
  usp: {}
  usp without its prompt: {prompt: none}
  cotta at the same rate: {method: cotta, learning_rate: 3.0e-4}
