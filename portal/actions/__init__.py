"""What people and programs can do. Each action is written once, with its audit record, and the
pages, the API and the commands all call it."""
