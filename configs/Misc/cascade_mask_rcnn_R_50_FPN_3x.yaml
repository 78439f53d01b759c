_BASE_: cascade_mask_rcnn_R_50_FPN_1x.yaml
SOLVER: {STEPS: [210000, 250000], MAX_ITER: 270000}
