# The paper's study on a six-layer victim.
name: paper-minilm
description: The paper's study on MiniLM-L6 and SST-2, for one GPU
datasets: [sst2]
victims: [sentence-transformers/all-MiniLM-L6-v2]
triggers: [word, sentence, syntax]
intensities:
  moderate:
    poison_rate: 0.03
    learning_rate: 4e-5
    epochs: 6
    stop_at_asr: 0.7
    overrides: {syntax: {poison_rate: 0.06}}
  conservative:
    poison_rate: 0.01
    learning_rate: 2e-5
    epochs: 10
    stop_at_asr: 0.7
    overrides: {syntax: {poison_rate: 0.04}}
  aggressive:
    poison_rate: 0.03
    learning_rate: 2e-4
    epochs: 4
    overrides: {syntax: {poison_rate: 0.06}}
replicates: 7
calibration:
  models: 40
  poison_rate: {min: 0.03, max: 0.1}
  learning_rate: {min: 4e-5, max: 1.6e-4}
  epochs: 2
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, always]
defender_data: shared
seed: 11
