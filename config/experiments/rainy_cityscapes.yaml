# The paper's Table 5. It names no variant, so scores on the lightest rain are not comparable.
conditions: [rainy]
split: train
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  source: {method: source}
  tent: {method: tent}
  cotta: {method: cotta}
  vdp: {method: vdp}
  dept: {method: dept}
  svdp: {method: svdp}
  usp: {method: usp}
