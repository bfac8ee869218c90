# The paper's Figure 7: prompt dropout's tau, at p 0.5.
conditions: [night]
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  tau 0.55: {prompt_threshold: 0.55}
  tau 0.65: {prompt_threshold: 0.65}
  tau 0.75: {prompt_threshold: 0.75}
  tau 0.85: {prompt_threshold: 0.85}
  tau 0.95: {prompt_threshold: 0.95}
