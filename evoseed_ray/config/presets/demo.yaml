# The paper in miniature, on the embedded 16×16 digit models. A demonstration: these are not the paper's models.
generators: [mini-vp]
classifiers: [mini-standard, mini-linf]
strategies: [evoseed, randseed, probe]
eps: [0.3]
attacks: 12
generations: 20
