surehand:
  device: cpu
  max_items: 4

handler:
  prefix: ">"
