"""Files to records: questions, answers and predictions."""
