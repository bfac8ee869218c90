# What each part of the realtime preset adds.
conditions: [fog, night, rain, snow]
runs:
  frozen: {method: source}
  default: {}
  no prompt: {prompt: none}
  prompt S from zero: {prompt: S}
  prompt alone: {learning_rate: 0}
  no statistics loss: {statistics_weight: 0}
  no consistency loss: {consistency_weight: 0}
  no class matching: {class_matching: false}
  no weather reset: {weather_reset: false}
  no pull: {source_pull: 0, prompt_pull: 0}
  teacher at 0.9: {teacher_momentum: 0.9}
