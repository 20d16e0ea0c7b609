"""Summaries whose length, entities, abstractiveness and style are as asked."""
