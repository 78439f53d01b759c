"""python -m d2lite, which is how torchrun runs the d2lite command."""

from .cli import main

if __name__ == "__main__":
    main()
