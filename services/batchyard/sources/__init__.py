"""Turns a model's `source` into a local folder, and keeps the downloads within a size limit.

Start with `fetcher`. `remote` defines what a source must offer, and `file_filter` chooses the files.

    hub, config_map         Hugging Face repositories and ConfigMaps.
    buckets/                S3, Google Cloud Storage and Azure Blob Storage.
    oci/                    Artifacts and images in an OCI registry.
    store, locks, eviction  The folder on disk, and its size limit.
    download                Fills one entry of that folder, and repairs it.
    integrity               Finds the files that an entry has lost.
    listing                 Describes a source's files, so that they can be checked without a download.
    local_files             Lists, measures and copies files on this machine.
    records                 Small facts that are saved, so that a start needs no network.
    threads                 Parallel requests, and deadlines.

The module for a kind of source, and so its client library, is imported when it is first needed.
"""
