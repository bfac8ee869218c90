# The paper's Table 6: what each component adds.
conditions: [fog]
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  1 source: {method: source}
  2 mean teacher: {prompt: none}
  3 with prompt: {prompt_pace: 0, prompt_keep: 1}
  4 with prompt and paced update: {prompt_keep: 1}
  5 with prompt and dropout: {prompt_pace: 0}
  6 whole: {}
