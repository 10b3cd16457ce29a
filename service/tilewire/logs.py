"""Logs one JSON object per line to stderr. Logs never contain API keys, or a request's tensors or options."""

import json
import logging
from datetime import UTC, datetime

_logger = logging.getLogger("tilewire")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)


def log_event(event: str, level: int = logging.INFO, error: BaseException | None = None, **fields: object) -> None:
    _logger.log(level, event, exc_info=error, extra={"fields": fields})
