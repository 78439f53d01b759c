_BASE_: ../Base-RCNN-FPN.yaml
