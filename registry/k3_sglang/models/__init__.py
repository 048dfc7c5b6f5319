"""SGLang's registry takes a package, and the `EntryClass` of each module in it."""
