# One weather for long, so that no reset undoes the drift.
conditions: [night]
rounds: 20
runs:
  default: {}
  no pull: {source_pull: 0, prompt_pull: 0}
