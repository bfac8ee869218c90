# The paper's Table 4: each class with USP and without, which there means CoTTA.
conditions: [fog, night, rain, snow]
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  without usp: {method: cotta}
  with usp: {method: usp}
