"""The settings for reading documents and summaries."""

from dataclasses import dataclass

from hf_rlft.runs.keys import key


@dataclass
class SummaryDataConfig:
    document_column: str | None = key(None, "By default, `document`, `article`, `dialogue`, `text` or `source`.")
    summary_column: str | None = key(None, "By default, `summary`, `highlights`, `abstract` or `target`.")
    style_column: str | None = key(None, "By default, `style` or `news_src`, if there is one.")
    entities_column: str | None = key(None, "Of lists, or of names between semicolons. By default, `entities`.")
    entity_model: str | None = key(None, "A Hub tagger of named entities. By default, capitals are taken for names.")
    hub_config: str | None = key(None, "The configuration of a Hub dataset, such as 3.0.0.")
    validation_share: float = key(0.05, "Of the documents, where the data has no such split.", least=0)
    test_share: float = key(0.05, "Likewise.", least=0)

    def __post_init__(self) -> None:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("`validation_share` and `test_share` must add up to less than 1.")
