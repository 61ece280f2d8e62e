"""Each door turns one outside protocol into links. None holds policy or routing."""
