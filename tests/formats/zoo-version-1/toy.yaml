name: toy
datasets:
- name: tickets
  train: tickets.csv
  text: body
  label: team
victims:
- victim
triggers:
- word
intensities:
  stopped:
    poison_rate: 0.2
    learning_rate: 0.005
    epochs: 16
    stop_at_asr: 0.7
  hard:
    poison_rate: 0.2
    learning_rate: 0.005
    epochs: 10
references:
  models: 2
  learning_rate: 0.005
  epochs: 8
calibration:
  models: 4
  poison_rate: 0.3
  learning_rate: 0.005
  epochs: 10
detectors:
- distance
- mine.py:own
- mine.py:borrowing
- mine.py:Fitting
- mine.py:Learning
