generators: [{model: mini-vp, name: digits, steps: 4}]
classifiers: [{model: mini-standard, name: plain}, mini-linf]
strategies: [evoseed, probe]
eps: [0.3]
attacks: 3
generations: 3
max_draws: 1
seed: 2
precision: float32
score: {classifiers: [mini-l2]}
runtime: {workers: 0}
