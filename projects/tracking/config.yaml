_BASE_: ../../configs/demo/shapes.yaml
TEST: {SAVE_BEST: true, METRIC: counting/mean_error, METRIC_MODE: min}
OUTPUT_DIR: output/tracking
