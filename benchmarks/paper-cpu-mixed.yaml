# The paper's suggested remedy. In paper-cpu's zoo, only the calibration models are new work.
name: paper-cpu-mixed
description: paper-cpu's test models, with calibration models of every intensity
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
calibration: {models: 40, mix_intensities: true}
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, always]
defender_data: shared
seed: 11
