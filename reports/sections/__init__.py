"""The content of a report's sections: sentences, tables and chart descriptions."""
