"""Forecasts of a Spark DataFrame. Only this package's modules import pyspark."""


def is_spark_frame(source: object) -> bool:
    """Whether `source` is a DataFrame of Spark or of Spark Connect."""
    return type(source).__module__.startswith("pyspark.sql.")
