env: reinforge.presets.dots_and_boxes:DotsAndBoxes
steps: 240_000
network: {encoder: {name: board, blocks: 2}}
algorithm:
  name: alphazero
  gamma: 1
  random_moves: 0.05
