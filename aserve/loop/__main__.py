from aserve.loop.main import main

main()
