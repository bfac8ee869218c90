# Runs that help and runs that harm, for scripts/check_audit.py.
runs:
  default: {}
  paper with one view: {preset: paper, scales: [1.0]}
  entropy alone: {guard: false, statistics_weight: 0, learning_rate: 0.05}
  statistics alone: {guard: false, entropy_weight: 0, learning_rate: 0.1}
