_BASE_: ../Base-RCNN-FPN.yaml
MODEL: {MASK_ON: true}
