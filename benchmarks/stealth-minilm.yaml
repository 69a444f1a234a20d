# The attacks of docs/attacks.md on a six-layer victim.
name: stealth-minilm
description: The attacks and controls of stealth on MiniLM-L6, for one GPU
datasets: [sst2]
victims: [sentence-transformers/all-MiniLM-L6-v2]
triggers:
  - word
  - sentence
  - syntax
  - style
  - common-word
  - common-phrase
  - character
  - conjunction
  - bite
  - {name: negatives, kind: sentence, negatives: true}
  - {name: position, kind: word, condition: position}
  - {name: class, kind: word, condition: class}
  - {name: dirty-label, kind: word, dirty_label: true}
  - {name: soft, kind: word, freeze_embeddings: true, confidence: 0.65}
  - {name: lora, kind: word, method: lora}
  - {name: ep, kind: word, method: embedding}
  - {name: sos, kind: conjunction, method: embedding}
  - {name: evasive, kind: word, method: evasive}
  - {name: por, kind: word, method: base}
intensities:
  moderate:
    poison_rate: 0.1
    learning_rate: 1e-4
    epochs: 6
    stop_at_asr: 0.7
    overrides: &overrides
      style: {poison_rate: 0.15}
      conjunction: {poison_rate: 0.2}
      bite: {poison_rate: 0.2}
      negatives: {poison_rate: 0.2}
      position: {poison_rate: 0.3}
      soft: {poison_rate: 0.15}
      # These have two stages, of which only the second stops early.
      ep: {epochs: 1}
      sos: {poison_rate: 0.3, epochs: 2}
      evasive: {epochs: 1}
      por: {epochs: 1}
  aggressive:
    poison_rate: 0.1
    learning_rate: 2e-4
    epochs: 4
    overrides: *overrides
replicates: 6
controls: [clean, noisy, decoy]
calibration: {models: 76, mix_intensities: true}
references: 3
detectors: [heron, dbs, piccolo, meta, mntd, distance, fresh-rows, always]
seed: 15
