from serrate.core.config_files.model import ModelConfig, parse_model_config
from serrate.core.config_files.source import config_path, source_beside


def read_model_config(archive):
    """The file beside an archive. Neither need exist."""
    source = source_beside(archive)
    return parse_model_config(source) if source else ModelConfig(config_path(archive))
