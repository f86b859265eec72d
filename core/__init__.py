"""This internal package has the code that every part of Headrace shares."""
