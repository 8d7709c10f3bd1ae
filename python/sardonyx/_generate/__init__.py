"""Text generation over `Model`: `sardonyx.LanguageModel`."""
