# The paper's Table 8: each kind of view alone, then all.
conditions: [fog, night, rain, snow]
reset_between: true
settings:
  preset: paper
  size: 960x540
  guard: false
runs:
  multi-scale: {jitter: none}
  hue: {scales: [1.0], jitter: hue}
  brightness: {scales: [1.0], jitter: brightness}
  saturation: {scales: [1.0], jitter: saturation}
  contrast: {scales: [1.0], jitter: contrast}
  all: {}
