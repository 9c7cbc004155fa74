# Kotyan et al., arXiv 2402.04699 (first version): 32 cells of 1,000 attacks.
generators: [edm-vp, edm-ve]
# The paper names the families, not the entries. These are assumed: the most robust of each.
classifiers:
  - robustbench:Linf/Standard
  - robustbench:corruptions/Diffenderfer2021Winning_LRR_CARD_Deck
  - robustbench:L2/Wang2023Better_WRN-70-16
  - robustbench:Linf/Wang2023Better_WRN-70-16
strategies: [evoseed, {strategy: randseed, eps: [0.1]}]
eps: [0.1, 0.2, 0.3]
attacks: 1000
population: 28
generations: 100
covariance: full
# On CPUs this grid is far too slow. To allow them anyway, add --set runtime.device=cpu.
runtime: {device: cuda}
