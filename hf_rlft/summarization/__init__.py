"""Summaries whose length, entities, abstractiveness and style are as asked.

INPUT is a text, a file of them, or - for stdin, to .txt or .jsonl. It takes --length N (in words), --length_bin N,
--abstractiveness N, --entities 'A, B' and --style NAME, as far as the model was trained with them.
"""
