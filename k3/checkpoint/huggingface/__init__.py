"""K3 behind the interface of `transformers`. Only `config` and `model` import that library."""
