"""Writes labelled images as one dataset: merged, cleaned and mapped, with its splits."""

from ..config.argument_parser import ForgivingParser
from ..config.data_flags import add_class_arguments
from ..config.overrides import split_overrides
from ..conversion.job import convert
from ..conversion.writing import WRITERS
from ..inference.outlining import add_sam_argument
from ..runtime.errors import UserError
from ..utils.logger import setup_logger


def main(argv: list[str]) -> None:
    """Runs `d2lite convert`."""
    parser = ForgivingParser(prog="d2lite convert", description=__doc__)
    parser.add_argument(
        "opts",
        nargs="*",
        metavar="SOURCE",
        help="labels in any format, of which later ones win; then any KEY VALUE overrides",
    )
    parser.add_argument("--data", action="append", default=[], help="a SOURCE, as train takes it")
    parser.add_argument("--format", default="coco", help=f"{', '.join(WRITERS)} (coco)")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="the dataset's folder")
    add_class_arguments(parser)
    parser.add_argument(
        "--masks-from-boxes",
        action="store_true",
        help="have SAM 2.1 outline each object that has only a box",
    )
    add_sam_argument(parser)
    parser.add_argument(
        "--num-gpus",
        type=int,
        default=1,
        metavar="N",
        help="workers that share the outlining; with no GPU they use the CPU",
    )
    args = parser.parse_args(argv)
    setup_logger()
    sources, overrides = split_overrides(args.opts)
    if sources and args.data:
        raise UserError("the sources' order counts, so give them all with --data, or all without.")
    convert(
        sources or args.data,
        args.output,
        format=args.format,
        classes=args.classes,
        ignore_classes=args.ignore_classes,
        overrides=overrides,
        masks_from_boxes=args.masks_from_boxes,
        sam_model=args.sam_model,
        num_gpus=args.num_gpus,
    )
