# The paper's Table 7: four prompt modules.
conditions: [fog]
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  S: {prompt: S}
  M: {prompt: M}
  L: {prompt: L}
  H: {prompt: H}
