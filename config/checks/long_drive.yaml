# One weather for long, so that no reset undoes the drift.
conditions: [night]
rounds: 10
runs:
  default: {}
  weak pull: {source_pull: 0.02, prompt_pull: 0.01}
  no pull: {source_pull: 0, prompt_pull: 0}
