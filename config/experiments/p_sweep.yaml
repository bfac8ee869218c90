# The paper's Figure 6: prompt dropout's p, at tau 0.75.
conditions: [night]
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  p 0.1: {prompt_keep: 0.1, prompt_threshold: 0.75}
  p 0.3: {prompt_keep: 0.3, prompt_threshold: 0.75}
  p 0.5: {prompt_keep: 0.5, prompt_threshold: 0.75}
  p 0.7: {prompt_keep: 0.7, prompt_threshold: 0.75}
  p 0.9: {prompt_keep: 0.9, prompt_threshold: 0.75}
