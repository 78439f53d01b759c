_BASE_: ../../configs/demo/shapes.yaml
MODEL:
  BACKBONE: {NAME: build_plain_fpn_backbone}
  PLAIN_NET: {WIDTHS: [16, 32, 64, 64]}
  FPN: {IN_FEATURES: [c2, c3, c4]}
  ROI_MASK_HEAD: {NAME: DilatedMaskHead}
  DILATED_MASK_HEAD: {DILATIONS: [1, 3]}
OUTPUT_DIR: output/custom_parts
