# The paper's models and radii, searched with drafted probe in place of its algorithms: 24 cells of 1,000 attacks.
generators: [edm-vp, edm-ve]
classifiers:
  - robustbench:Linf/Standard
  - robustbench:corruptions/Diffenderfer2021Winning_LRR_CARD_Deck
  - robustbench:L2/Wang2023Better_WRN-70-16
  - robustbench:Linf/Wang2023Better_WRN-70-16
strategies: [probe]
eps: [0.1, 0.2, 0.3]
attacks: 1000
population: 28
generations: 100
# On CPUs this grid is far too slow. To allow them anyway, add --set runtime.device=cpu.
runtime: {device: cuda}
