# Light and views that scripts/vary_drive.py writes, each from the source.
reset_between: true
runs:
  frozen: {method: source}
  default: {}
  no class matching: {class_matching: false}
