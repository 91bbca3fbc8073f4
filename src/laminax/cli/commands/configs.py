def command() -> None:
    """List the shipped configs."""
    from laminax import config

    shipped = config.shipped()
    for name, description in shipped.items():
        print(f"{name:{max(map(len, shipped))}}  {description}")
