generators: [mini-ve]
classifiers: [mini-l2]
strategies: [evoseed, probe]
eps: [0.3]
attacks: 2
generations: 2
runtime: {workers: 0}
