# For a GPU: starts from timm's ImageNet ResNet-50, and so needs longer than the COCO one.
_BASE_: mask_rcnn_R_50_FPN_coco.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.a1_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS: {STRIDE_IN_1X1: false}
INPUT: {FORMAT: RGB}
SOLVER: {BASE_LR: 0.01, WARMUP_ITERS: 500, STEPS: [6300, 8100], MAX_ITER: 9000}
