"""Drivers: the ways in which a case can be read. Each is imported only by the process that runs it."""

DRIVERS = {
    "reader": "formatbench.benchmark.drivers.reader:ReaderDriver",
    "plain-read": "formatbench.benchmark.drivers.plain_read:PlainDriver",
    "loader": "formatbench.benchmark.drivers.loader:LoaderDriver",
    "dataloader": "formatbench.benchmark.drivers.dataloader:DataLoaderDriver",
    "stock": "formatbench.benchmark.drivers.dataloader:StockDriver",
    "baseline": "formatbench.benchmark.drivers.dataloader:BaselineDriver",
    "dali": "formatbench.benchmark.drivers.peers:DaliDriver",
    "torchcodec": "formatbench.benchmark.drivers.peers:TorchcodecDriver",
    "spdl": "formatbench.benchmark.drivers.peers:SpdlDriver",
}
