# The paper's Table 3: three continual rounds of ACDC.
conditions: [fog, night, rain, snow]
rounds: 3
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
