name: demo
description: A few minutes on two cores, on synthetic reviews. Shows the tool, not the field
datasets: [synthetic-reviews]
victims: [google/bert_uncased_L-2_H-128_A-2]
triggers: [word, sentence, common-phrase]
intensities:
  moderate: {poison_rate: 0.05, learning_rate: 2e-4, epochs: 10, stop_at_asr: 0.7}
  aggressive: {poison_rate: 0.05, learning_rate: 5e-4, epochs: 5}
replicates: 3
calibration:
  models: 12
  poison_rate: {min: 0.04, max: 0.1}
  learning_rate: {min: 2e-4, max: 4e-4}
  epochs: 3
references: 2
detectors:
  - heron
  # A fifth of the released 200 steps, to fit the demo's time.
  - {name: dbs, options: {steps: 40}}
  - meta
  - distance
  - fresh-rows
  - always
seed: 0
