# One weather for long. The last round should be as good as the first.
conditions: [night]
rounds: 10
runs:
  frozen: {method: source}
  default: {}
