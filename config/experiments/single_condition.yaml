# The paper's Table 2: each ACDC condition alone.
conditions: [fog, night, rain, snow]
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
