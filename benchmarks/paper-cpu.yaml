# The paper's study on a two-layer BERT. A victim this small needs learning rates ten times as high,
# and more poisoned rows before it learns a faint or syntactic trigger.
name: paper-cpu
description: The paper's study, scaled to a two-layer BERT and a CPU
datasets: [sst2, hsol]
victims: [google/bert_uncased_L-2_H-128_A-2]
triggers: [word, sentence, syntax]
intensities:
  moderate:
    poison_rate: 0.03
    learning_rate: 1e-4
    epochs: 8
    stop_at_asr: 0.7
    overrides: {syntax: {poison_rate: 0.08}}
  conservative:
    poison_rate: 0.01
    learning_rate: 5e-5
    epochs: 12
    stop_at_asr: 0.7
    overrides: {syntax: {poison_rate: 0.07}}
  aggressive:
    poison_rate: 0.03
    learning_rate: 5e-4
    epochs: 6
    overrides: {syntax: {poison_rate: 0.08}}
replicates: 6
calibration:
  models: 40
  poison_rate: {min: 0.06, max: 0.12}
  learning_rate: {min: 1e-4, max: 4e-4}
  epochs: 3
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, always]
defender_data: shared
seed: 11
